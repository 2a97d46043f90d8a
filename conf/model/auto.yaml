# Chosen by measuring the candidates in search.models.
name: auto
