"""What a traced run found out: all that the rules know besides the source."""
