// Stages a product's operands in shared memory, a block at a time. A workgroup's block of the result
// has block_rows rows and block_quads quads, and each pass takes block_k_steps steps of K. Before
// including this, define Staged (the type that holds four elements), `to_staged`, and PAD (spare
// vectors after each row, which avoid bank conflicts).

shared Staged staged[SHARED_VECTORS];

int left_slot(int row, int k_step) { return row * (block_k_steps + PAD) + k_step; }
int right_slot(int depth, int quad) { return left_slot(block_rows, 0) + depth * (block_quads + PAD) + quad; }

// An Item is what one load brings: SPAN vectors. Working out addresses takes most of a pass, so
// the fewer loads the better.
#if WIDE
#define Item uvec4
#define SPAN 2
Item left_item(Row row, KStep k_step) { return x_eight(left_address(row, k_step)); }
void put(int slot, Item item) {
  staged[slot] = item.xy;
  staged[slot + 1] = item.zw;
}
#else
#define Item Staged
#define SPAN 1
Item left_item(Row row, KStep k_step) { return to_staged(x_load(left_address(row, k_step), k_step.count)); }
void put(int slot, Item item) { staged[slot] = item; }
#endif

// Of the left operand, a thread loads one step of K from several rows.
int left_row(int i) { return digit(block_k_steps / SPAN, WORKGROUP) + i * (WORKGROUP * SPAN / block_k_steps); }
int left_k_step() { return digit(1, block_k_steps / SPAN) * SPAN; }
int left_loads() { return (block_rows * block_k_steps / SPAN + WORKGROUP - 1) / WORKGROUP; }
bool has_left(int i) { return block_rows * block_k_steps / SPAN % WORKGROUP == 0 || left_row(i) < block_rows; }

// Of the right one, it loads one column of items from several steps: every SPAN-th element of each.
int right_k_step(int i) { return digit(block_quads, WORKGROUP) + i * (WORKGROUP / block_quads); }
int right_element(int k) { return digit(block_quads / SPAN, SPAN) + k * SPAN; }
int right_quad() { return digit(1, block_quads / SPAN) * SPAN; }
int right_loads() { return (block_quads * block_k_steps + WORKGROUP - 1) / WORKGROUP; }
bool has_right(int i) { return block_quads * block_k_steps % WORKGROUP == 0 || right_k_step(i) < block_k_steps; }

bool exists(int k_step) { return k_steps % block_k_steps == 0 || k_step < k_steps; }

Row staged_rows[LEFT_LOADS + SPARE_ELEMENTS];
Item next_lefts[LEFT_LOADS + SPARE_ELEMENTS];
Item next_rights[4 * RIGHT_LOADS + SPARE_ELEMENTS];

// Starts the loads for the next pass. Using a result here would stall the multiplying of this pass.
void fetch(Block block, int first_k_step) {
  int number = first_k_step + left_k_step(), column = within_columns(block.column + 4 * right_quad()) & -4 * SPAN;
  KStep k_step = k_step_at(block.batch, number);
  UNROLL for (int i = 0; i < left_loads(); ++i) {
    Item item = Item(0);
    if (exists(number) && is_inside(staged_rows[i], k_step)) item = left_item(staged_rows[i], k_step);
    next_lefts[i] = item;
  }
  UNROLL for (int i = 0; i < right_loads(); ++i) {
    number = first_k_step + right_k_step(i);
    UNROLL for (int k = 0; k < 4 / SPAN; ++k) next_rights[4 * i + k] = Item(0);
    if (has_right(i) && exists(number)) {
      k_step = k_step_at(block.batch, number);
#if WIDE
      UNROLL for (int k = 0; k < 2; ++k) next_rights[4 * i + k] = right_eight(k_step, right_element(k), column);
#else
      mat4 values = right(k_step, column);
      UNROLL for (int k = 0; k < 4; ++k) next_rights[4 * i + k] = to_staged(values[k]);
#endif
    }
  }
}

void stage() {
  UNROLL for (int i = 0; i < left_loads(); ++i) {
    if (has_left(i)) put(left_slot(left_row(i), left_k_step()), next_lefts[i]);
  }
  UNROLL for (int i = 0; i < right_loads(); ++i) {
    UNROLL for (int k = 0; k < 4 / SPAN; ++k) {
      if (has_right(i)) put(right_slot(4 * right_k_step(i) + right_element(k), right_quad()), next_rights[4 * i + k]);
    }
  }
}

// Add the product of what is in shared memory to the sums.
void multiply();

// Each block is fetched while the one before it is multiplied.
void run_passes(Block block) {
  UNROLL for (int i = 0; i < left_loads(); ++i) {
    staged_rows[i] = row_at(block.batch, within_rows(block.row + (has_left(i) ? left_row(i) : 0)));
  }
  [[dont_unroll]] for (int first_k_step = 0;; first_k_step += block_k_steps) {
    if (first_k_step < k_steps) fetch(block, first_k_step);
    if (first_k_step > 0) {
      multiply();
      barrier();
    }
    if (first_k_step >= k_steps) break;
    stage();
    barrier();
  }
}
