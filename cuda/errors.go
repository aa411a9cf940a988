package cuda

import "errors"

// ErrDeviceLost matches, by errors.Is, a failure after which the device can do
// no more work until the process restarts.
var ErrDeviceLost = errors.New("the GPU is lost to this process, which must restart")
