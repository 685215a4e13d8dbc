/* The workspaces of three ranks under weak ordering.
 *
 * A store stays in flight until its cell's owner happens to see it or its writer releases, so stores to different
 * cells show in any order. A store in flight is never lost. Loads keep program order: the acquire side and the
 * barriers between a block's threads are not modelled.
 *
 * A run of stores is one step, as they still show one by one. So is a run of loads until it has to wait, as no peer
 * can tell how far it has got. Stores may join the loads before them, as they can still show late. */

#define RANKS 3
#define me _pid
#define PEER(distance) ((me + (distance)) % RANKS)

/* The regions of a channel. Each has a cell for every owner and every other rank that sends to it. */
#define SIGNATURES(parity) (parity)
#define STEPS 2
#define PAYLOAD(buffer) (3 + (buffer))
#define WORDS(buffer, box) (5 + 2 * (buffer) + (box))
#define REGIONS 9
#define CELLS (REGIONS * RANKS * 2)

#define CELL(region, owner, distance) (((region) * RANKS + (owner)) * 2 + (distance) - 1)
#define FROM(region, distance) CELL(region, me, distance)
#define TO(region, distance) CELL(region, PEER(distance), RANKS - (distance))

byte memory[CELLS];
byte flight[CELLS]; /* 0, or a writer and a value below 64. */
#define WRITER(cell) (flight[cell] / 64 - 1)
#define VALUE(cell) (flight[cell] % 64)

hidden byte i; /* Scratch, for use inside one d_step. */

inline land(cell) {
  memory[cell] = VALUE(cell);
  flight[cell] = 0
}

/* One writer's stores to a cell keep their order. Those of two writers would not, so they must never meet. */
inline store_relaxed(cell, value) {
  if
  :: flight[cell] -> assert(WRITER(cell) == me); land(cell)
  :: else
  fi;
  flight[cell] = (me + 1) * 64 + (value)
}

inline release() {
  for (i : 0 .. CELLS - 1) {
    if
    :: WRITER(i) == me -> land(i)
    :: else
    fi
  }
}

/* Comes before a load that does not poll: a store in flight may or may not have arrived. */
inline maybe_land(cell) {
  if
  :: flight[cell] -> land(cell)
  :: true
  fi
}
