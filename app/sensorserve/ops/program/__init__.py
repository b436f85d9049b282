"""Row programs: many row-wise steps in one kernel call. csrc/math/program.h defines them."""
