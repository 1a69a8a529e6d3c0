"""Statistics over random initialisations."""
