"""Train a student on a teacher's predictions."""
