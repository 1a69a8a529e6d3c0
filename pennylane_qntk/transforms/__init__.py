"""The verbs that users call. Each asks a `Model` for derivatives, and hands them to the theory."""
