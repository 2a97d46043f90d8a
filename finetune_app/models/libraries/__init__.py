"""A file for each library that builds models. Each imports its library only when it is used."""
