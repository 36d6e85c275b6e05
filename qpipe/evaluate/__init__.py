"""A build against its source: distances between logits, answers, task scores, and the grade that they make."""
