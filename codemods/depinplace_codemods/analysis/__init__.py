"""What may be proved from the source. Whatever is not recognised here counts as unproved."""
