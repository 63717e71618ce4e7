"""The trainers of a job as a group: their barriers, and what they tell one another there."""
