"""The traced run of each target, its faults, and the findings in words. Private."""
