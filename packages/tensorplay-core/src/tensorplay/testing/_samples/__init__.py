"""The rows of the op table, in a module for each subject."""
