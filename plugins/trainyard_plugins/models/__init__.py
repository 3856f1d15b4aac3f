"""Models, each built as a Blueprint: the part that one rank holds, and where its weights come from."""
