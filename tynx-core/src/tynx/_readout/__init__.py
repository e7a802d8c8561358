"""Reading a module's forward as a list of statements, for add-ons that print it."""
