package background

// GrowStack gives a new goroutine a stack of 16 KiB while that stack is still shallow. Otherwise the
// runtime doubles it several times in the depth of the first calls, and moves many frames each time.
func GrowStack() { useFrame(0) }

//go:noinline
func useFrame(index int) byte {
	var frame [10 << 10]byte
	return frame[index]
}
