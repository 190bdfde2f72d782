package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/plait-net/plait/pkg/api"
)

const maxRequest = 4 << 20

var statusCodes = map[api.Code]int{
	api.CodeUnavailable: http.StatusServiceUnavailable,
	api.CodeInvalid:     http.StatusBadRequest,
	api.CodeUnknown:     http.StatusNotFound,
	api.CodeFull:        http.StatusConflict,
	api.CodeStorage:     http.StatusInsufficientStorage,
	api.CodeInternal:    http.StatusInternalServerError,
}

// JSON makes a route that answers with the handler's result, or with its error as an api.Error.
func JSON[T any](handle func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		result, err := handle(r)
		if err != nil {
			WriteError(w, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(result)
	}
}

// WriteError answers with an error as an api.Error.
func WriteError(w http.ResponseWriter, err error) {
	var failure *api.Error
	if !errors.As(err, &failure) {
		failure = &api.Error{Code: api.CodeInternal, Message: err.Error()}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(statusCodes[failure.Code])
	_ = json.NewEncoder(w).Encode(failure)
}

// Errorf returns an error of a kind that the client can tell.
func Errorf(code api.Code, format string, args ...any) error {
	return &api.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Decode reads the body of a request.
func Decode[T any](r *http.Request) (body T, err error) {
	if err := json.NewDecoder(http.MaxBytesReader(nil, r.Body, maxRequest)).Decode(&body); err != nil {
		return body, Errorf(api.CodeInvalid, "cannot read the request: %v", err)
	}
	return body, nil
}
