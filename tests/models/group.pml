/* Three ranks that make an endless sequence of calls, in every order, on one channel. A process is one rank's block.
 *
 * It holds that a rank accepts a call only if all ranks made that call and every value it read was the one meant for
 * it, that a mismatch is reported only if there is one, and that nobody waits for ever.
 *
 * LOW_LATENCY, PIPELINED and MIXED choose the calls. One rank makes another call than the rest: with DISAGREE at
 * once, and with MAY_DISAGREE at any time. CMakeLists.txt lists the switches that break a protocol. */

mtype = { one_shot, two_shot, pipelined, all_reduce, reduce_scatter, all_gather };

#include "memory.pml"
#include "channel.pml"
#include "low_latency.pml"
#include "pipelined.pml"

#define CALL(a, o, s) algorithm = a; operation = o; size = s

inline choose_call() {
  if
#ifdef LOW_LATENCY
  :: CALL(one_shot, all_reduce, 0)
  :: CALL(one_shot, all_reduce, 2)
  :: CALL(two_shot, all_reduce, 1)
  :: CALL(two_shot, reduce_scatter, 1) /* Makes the same accesses as one row of one-shot. */
  :: CALL(two_shot, all_gather, 1)
#endif
#ifdef PIPELINED
  :: CALL(pipelined, all_reduce, 0)
  :: CALL(pipelined, all_reduce, 1)
  :: CALL(pipelined, all_reduce, 2)
  :: CALL(pipelined, reduce_scatter, 0) /* Makes the same accesses as an empty all-gather. */
  :: CALL(pipelined, reduce_scatter, 1)
  :: CALL(pipelined, reduce_scatter, 2)
  :: CALL(pipelined, all_gather, 1)
  :: CALL(pipelined, all_gather, 2)
#endif
#ifdef MIXED
  :: CALL(two_shot, all_reduce, 1)
  :: CALL(pipelined, reduce_scatter, 1)
#endif
  fi
}

/* The calls that each rank has yet to make. The first rank to need another one chooses it for all. */
chan agenda[RANKS] = [3] of { mtype, mtype, byte, bool };

inline next_call() {
  if
  :: empty(agenda[me]) && nfull(agenda[PEER(1)]) && nfull(agenda[PEER(2)]) ->
    choose_call();
#if defined(MAY_DISAGREE)
    if
    :: disputed = true
    :: true
    fi;
#elif defined(DISAGREE)
    disputed = true;
#endif
    agenda[PEER(1)] ! algorithm, operation, size, disputed;
    agenda[PEER(2)] ! algorithm, operation, size, disputed
  :: agenda[me] ? algorithm, operation, size, disputed
  fi;
  if
  :: disputed && me == 0 -> departs = true; choose_call() /* The same choice stands for another dtype or codec. */
  :: else
  fi
}

active [RANKS] proctype rank() {
  byte calls, steps, epoch; /* detail::Counters */
  mtype algorithm, operation;
  byte size, tile;
  bool disputed; /* The ranks disagree on this call, */
  bool departs;  /* and this is the odd one. */
  bool wrong;    /* It has read a value that was not meant for this call. */

  do
  :: atomic { next_call() };
    if
    :: algorithm == pipelined -> run_pipelined()
    :: else -> exchange()
    fi;
    atomic {
      assert(!wrong && !disputed);
      CALL(0, 0, 0); /* States that differ only in a finished call are the same. */
      tile = 0
    }
  od;

mismatch:
  assert(disputed)
}
