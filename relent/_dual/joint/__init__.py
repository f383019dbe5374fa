"""A first attempt that is small to compile and quick in a batch: Newton's method on `ν` and `λ` together."""

from relent._dual.joint.answer import JointGoal, keeps_inverse, solve_jointly
