"""What every layer uses: arrays, checks, memory, files, threads and the private names of other libraries."""
