"""Labels for image files, from the evidence around them: tables, folders and names."""
