package api

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestABlankDropEstablishedIsFalse(t *testing.T) {
	options, err := ParseOptions(httptest.NewRequest(http.MethodPut, "/policy?dropEstablished=", nil), DropEstablished)
	if err != nil || options.DropEstablished {
		t.Errorf("got %+v, %v", options, err)
	}
}
