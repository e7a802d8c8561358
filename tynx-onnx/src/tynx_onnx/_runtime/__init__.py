"""Running a graph: Session, captured segments and control flow."""
