"""What the tool and the processes that it starts tell each other, through a run's folder. Private."""
