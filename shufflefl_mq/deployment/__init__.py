"""Creation, enrolment and supervision of a run's parties and broker."""
