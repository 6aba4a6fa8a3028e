"""One reader per format. Each gives episodes of lazy columns, with the actions still among them."""
