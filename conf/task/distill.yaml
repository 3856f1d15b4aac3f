# Set task.teacher. With data=prompts the student learns on its own answers.
kind: distill
