"""A model as the importer holds it: graph, values, dtypes, errors and limits."""
