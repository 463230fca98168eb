// Brings a product's operands into shared memory, a block at a time. A workgroup's block of the
// result has block_rows rows and block_quads vectors across, and each pass takes block_steps steps
// of the depth. Define Staged, the vector type to hold, and PAD, which spreads rows over the banks.

shared Staged staged[SHARED_VECTORS];

int left_slot(int row, int step) { return row * (block_steps + PAD) + step; }
int right_slot(int depth, int quad) { return left_slot(block_rows, 0) + depth * (block_quads + PAD) + quad; }

Row staged_rows[LEFT_LOADS];
// The next block of each operand, fetched while this one is multiplied.
Staged next_lefts[LEFT_LOADS];
Staged next_rights[4 * RIGHT_LOADS];

int left_loads() { return (block_rows * block_steps + WORKGROUP - 1) / WORKGROUP; }
int right_loads() { return (block_quads * block_steps + WORKGROUP - 1) / WORKGROUP; }
// The i-th of the items that this invocation moves.
int item(int i) { return int(gl_LocalInvocationID.x) + i * WORKGROUP; }

void fetch(Block block, int first_step) {
  bool whole = steps % block_steps == 0;
  int number = first_step + item(0) % block_steps;
  Step step = step_at(block.batch, min(number, steps - 1));
  UNROLL for (int i = 0; i < left_loads(); ++i) {
    Staged values = Staged(left(staged_rows[i], step));
    next_lefts[i] = whole || number < steps ? values : Staged(0);
  }
  UNROLL for (int i = 0; i < right_loads(); ++i) {
    if (block_quads * block_steps % WORKGROUP != 0 && item(i) >= block_quads * block_steps) continue;
    number = first_step + item(i) / block_quads;
    mat4 values = right(step_at(block.batch, min(number, steps - 1)), within_columns(block.column + 4 * (item(i) % block_quads)));
    UNROLL for (int k = 0; k < 4; ++k) {
      next_rights[4 * i + k] = whole || number < steps ? Staged(values[k]) : Staged(0);
    }
  }
}

// Call this for first_step = 0, block_steps, ... Afterwards, shared memory holds those steps.
void stage(Block block, int first_step) {
  UNROLL for (int i = 0; i < left_loads(); ++i) {
    int row = item(i) / block_steps;
    if (row < block_rows) staged[left_slot(row, item(0) % block_steps)] = next_lefts[i];
  }
  UNROLL for (int i = 0; i < 4 * right_loads(); ++i) {
    int depth = 4 * (item(i / 4) / block_quads) + i % 4;
    if (depth < 4 * block_steps) staged[right_slot(depth, item(i / 4) % block_quads)] = next_rights[i];
  }
  barrier();
  if (first_step + block_steps < steps) fetch(block, first_step + block_steps);
}

void start_staging(Block block) {
  UNROLL for (int i = 0; i < left_loads(); ++i) {
    staged_rows[i] = row_at(block.batch, within_rows(block.row + min(item(i) / block_steps, block_rows - 1)));
  }
  if (steps > 0) fetch(block, 0);
}
