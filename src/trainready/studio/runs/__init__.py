"""What studio does with training runs: lists, resumes, exports, evaluates, renames and deletes them."""
