"""The client role, which turns models into reports within each person's budget."""
