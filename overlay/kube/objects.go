package kube

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"fastlet-egress/internal/budget"
)

const (
	// maxObjectSize allows for 1 MiB of data in which JSON escapes every byte,
	// and for its annotations.
	maxObjectSize = 16 << 20

	// decodeFactor is the memory for each byte of an object while it is decoded: two
	// in the decoder's buffer, which doubles, and one in the result.
	decodeFactor = 3

	// freeBytes of an object are not charged, so that a small edit arrives however full the budget is.
	freeBytes = 64 << 10
)

// objectReader decodes a stream of JSON objects, and charges for each while it does.
type objectReader struct {
	from   io.Reader
	memory *budget.Account

	readAhead bytes.Buffer // the start of the next object
	size      int          // of the current object, so far
	charged   budget.Cost
}

// decode uses a new decoder each time. One that lasted would keep its buffer for as long as the watch runs.
func (r *objectReader) decode(into any) error {
	r.size, r.charged = 0, budget.Cost{}
	decoder := json.NewDecoder(io.MultiReader(&r.readAhead, r))
	err := decoder.Decode(into)
	r.memory.Release(r.charged)
	if err != nil {
		return err
	}
	var rest bytes.Buffer
	_, err = rest.ReadFrom(io.MultiReader(decoder.Buffered(), &r.readAhead))
	r.readAhead = rest
	return err
}

// Read fails with an error that cannot pass for a clean end of the stream.
func (r *objectReader) Read(into []byte) (int, error) {
	if r.size >= maxObjectSize {
		return 0, fmt.Errorf("an object is larger than %d MiB", maxObjectSize>>20)
	}
	into = into[:min(len(into), freeBytes)]
	cost := budget.Cost{Heap: budget.Bytes(decodeFactor * max(r.size+len(into)-freeBytes, 0))}
	if refusal, refused := errors.AsType[*budget.ExceededError](r.memory.Resize(r.charged, cost)); refused {
		refusal.Need, refusal.Left = cost.Total(), refusal.Left+r.charged.Total()
		return 0, fmt.Errorf("the first %s of the object: %w", budget.Bytes(r.size+len(into)), refusal)
	}
	r.charged = cost
	n, err := r.from.Read(into)
	r.size += n
	return n, err
}
