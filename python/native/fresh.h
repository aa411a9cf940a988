// Making new host memory cheap to fill. The first touch of a page costs several times its copy.
#ifndef FRESH_H
#define FRESH_H

#include "copy.h"

// prepare_fresh takes the pieces of a copy into memory that has just been allocated. It needs the GIL.
void prepare_fresh(const Pieces *targets);

#endif
