"""Records when a rank's step did what, and breaks a step's time into its parts."""
