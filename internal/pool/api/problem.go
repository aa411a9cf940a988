package api

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// statuses has the kinds of failure that are the request's. Any other may pass, and has the status 503.
var statuses = map[wire.Code]int{
	wire.Invalid:  http.StatusBadRequest,
	wire.NotFound: http.StatusNotFound,
	wire.Rejected: http.StatusConflict,
	wire.Stale:    http.StatusGone,
	wire.TooLarge: http.StatusRequestEntityTooLarge,
	wire.Full:     http.StatusTooManyRequests,
}

// problemOf describes an error as RFC 9457 does.
func problemOf(err error) *huma.ErrorModel {
	if problem, ok := errors.AsType[*huma.ErrorModel](err); ok {
		return problem
	}
	status := cmp.Or(statuses[wire.AsError(err).Code], http.StatusServiceUnavailable)
	return &huma.ErrorModel{Status: status, Title: http.StatusText(status), Detail: state.Redact(err.Error())}
}

func writeProblem(w http.ResponseWriter, err error) {
	problem := problemOf(err)
	challenge(w, problem.Status)
	w.Header().Set("Content-Type", problemType)
	w.WriteHeader(problem.Status)
	_ = json.NewEncoder(w).Encode(problem)
}

// errorOf turns a problem that the client has read into an error of the same kind.
func errorOf(problem *huma.ErrorModel) error {
	failure := wire.Error{Code: wire.Invalid, Message: problem.Detail}
	if problem.Status >= http.StatusInternalServerError {
		failure.Code = wire.Unavailable
	}
	for code, status := range statuses {
		if status == problem.Status {
			failure.Code = code
		}
	}
	for _, detail := range problem.Errors {
		failure.Message += "; " + detail.Location + ": " + detail.Message
	}
	return failure
}
