"""`kvkeep check`: tests a policy that a user wrote."""
