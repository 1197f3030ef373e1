package main

import (
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// Every scene checks what it tells.
func TestDemo(t *testing.T) { play(t, t.Output()) }
