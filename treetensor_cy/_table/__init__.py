"""What each operation is: its action, its effect on rows and its kernel."""
