package api

import (
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"
)

var methods = []string{http.MethodDelete, http.MethodGet, http.MethodHead, http.MethodPatch, http.MethodPost}

// checkRoute refuses a request that no route takes. The mux would refuse it in plain text, and not as a problem.
func (c *call) checkRoute() error {
	if c.hasRoute(c.request.Method) {
		return nil
	}
	var allowed []string
	for _, method := range methods {
		if c.hasRoute(method) {
			allowed = append(allowed, method)
		}
	}
	if len(allowed) == 0 {
		return huma.Error404NotFound("the API has no such path; /v1/openapi.json lists its routes")
	}
	list := strings.Join(allowed, ", ")
	c.response.Header().Set("Allow", list)
	return huma.Error405MethodNotAllowed("this path takes only " + list)
}

func (c *call) hasRoute(method string) bool {
	request := *c.request
	request.Method = method
	_, pattern := c.server.mux.Handler(&request)
	return pattern != ""
}
