# The winner of a race between the candidates in search.models.
name: auto
