"""A torch module as a model. Importing a module here loads torch."""
