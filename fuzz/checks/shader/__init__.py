"""`tt.check_shader`: fuzzes one shader of the user's."""
