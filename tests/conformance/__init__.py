"""One table of circuits and argument forms, run through every entry point."""
