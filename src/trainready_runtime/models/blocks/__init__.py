"""The pieces that families are built from. docs/dev/add-a-model.md says how to add one."""
