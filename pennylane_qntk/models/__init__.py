"""QNodes and torch modules as one kind of object, a `Model`, which gives outputs and derivatives."""
