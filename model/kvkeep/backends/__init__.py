"""The arithmetic, behind one seam."""
