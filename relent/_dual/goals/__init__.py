"""What can fix the multiplier. Each file is one kind of goal."""

from relent._dual.goals.radius import Greedy, Radius
from relent._dual.goals.size import Size
from relent._dual.goals.subject_to import SubjectTo, map_target, target_of
from relent._dual.goals.target import Target
from relent._dual.goals.tilt import Tilt
