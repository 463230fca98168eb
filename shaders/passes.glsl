// Passes over one row of x, or some steps of it, for a kernel on rows.glsl. Where no sharer takes
// more than HELD steps, it reads them once and keeps them in registers. A HELD of 0 keeps nothing.

Index start;
int first_step, end_step;

int step_of(int turn) { return first_step + sharer() + turn * sharers; }
Index index_of(int turn) { return row_step(start, step_of(turn)); }
int lanes_of(int turn) { return lanes_at(index_of(turn)); }

// KEEP puts a result in the place of a turn's values. KEPT gives that, or else computes it again.
#if HELD > 0
x_Texel held[HELD];
x_Texel values_of(int turn) { return held[turn]; }
#define EACH_TURN UNROLL for (int turn = 0; turn < HELD; ++turn) if (step_of(turn) < end_step)
#define KEEP(turn, result) held[turn] = (result)
#define KEPT(turn, result) held[turn]
#else
x_Texel values_of(int turn) { return x_read(index_of(turn), lanes_of(turn)); }
// Where no sharer has a second turn, NVIDIA's driver 580 miscompiles a loop that tests its own step.
bool goes_on(int turn) { return (reduced.total <= sharers ? first_step + turn * sharers : step_of(turn)) < end_step; }
#define EACH_TURN for (int turn = 0; goes_on(turn); ++turn) if (step_of(turn) < end_step)
#define KEEP(turn, result)
#define KEPT(turn, result) (result)
#endif

// For a kernel that fills `held` by itself.
void enter_row(int first, int count) {
  start = row_start();
  first_step = first;
  end_step = min(first + count, steps_end());
}

// Surplus turns read the last step again, since a branch would make each load wait for the last.
Index index_to_read(int turn) { return row_step(start, min(step_of(turn), reduced.total - 1)); }

void begin_row(int first, int count) {
  enter_row(first, count);
#if HELD > 0
  UNROLL for (int turn = 0; turn < HELD; ++turn) {
    Index index = index_to_read(turn);
    held[turn] = x_read(index, lanes_at(index));
  }
#endif
}
