/* What the pseudo-TA needs of a board, besides the functions of grt_board.h. */
#ifndef BOARD_H
#define BOARD_H

#include "grt_replay.h"

/* Calls grt_start with the board's arena, provisioning record and GPU memory. Returns NULL if that fails. */
struct grt_replayer *board_start_replayer(void);

#endif
