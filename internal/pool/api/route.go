package api

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// The media types of bodies.
const (
	jsonType    = "application/json"
	problemType = "application/problem+json"
	eventsType  = "text/event-stream"
	yamlType    = "application/yaml"
	tensorsType = "application/octet-stream"
)

// maxBodyBytes bounds every body but a job's.
const maxBodyBytes = 1 << 20

// call is a request whose caller is known. Its context also ends when the caller's token does.
type call struct {
	context.Context
	server   *Server
	request  *http.Request
	response http.ResponseWriter
	state    *state.State // the latest when the request came

	role, origin string // the origin names the caller in the log
	// These are zero for a caller in the state folder.
	secret  []byte
	expires time.Time
	lease   context.Context

	key   string // its idempotency key, if any
	input any    // its parameters and its body, unless that is streamed
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

// route describes a method and a path under /v1.
type route struct {
	id, method, path, summary string
	// viewers lets a viewer's token call it too. Its method must then be GET.
	viewers bool
	status  int               // of a success, unless that is 200
	upload  *huma.RequestBody // a body that the handler reads by itself
}

// none is the input of a route that takes nothing.
type none struct{}

// addRoute adds a route that answers with JSON. The tags of I's fields say where in a request they are.
func addRoute[I, O any](s *Server, r route, handle func(*call, *I) (O, error)) {
	type output struct{ Body O }
	huma.Register(s.routes, s.operation(r), func(ctx context.Context, input *I) (*output, error) {
		c := callOf(ctx)
		c.input = input
		body, err := handle(c, input)
		if err != nil {
			return nil, c.problem(err)
		}
		return &output{body}, nil
	})
}

// addStream adds a route that answers bit by bit. Its handler checks the request, and returns what writes the answer.
func addStream[I any](s *Server, r route, mediaType string, open func(*call, *I) (write func(), _ error)) {
	operation := s.operation(r)
	content := map[string]*huma.MediaType{mediaType: {}}
	operation.Responses["200"] = &huma.Response{Description: "OK", Content: content}
	huma.Register(s.routes, operation, func(ctx context.Context, input *I) (*huma.StreamResponse, error) {
		c := callOf(ctx)
		write, err := open(c, input)
		if err != nil {
			return nil, c.problem(err)
		}
		c.response.Header().Set("Content-Type", mediaType)
		return &huma.StreamResponse{Body: func(huma.Context) { write() }}, nil
	})
}

func (c *call) problem(err error) error {
	problem := problemOf(c.explain(err))
	challenge(c.response, problem.Status)
	return problem
}

func (s *Server) operation(r route) huma.Operation {
	role := state.RoleOperator
	if r.viewers {
		role = state.RoleViewer
	}
	problem := s.routes.OpenAPI().Components.Schemas.Schema(reflect.TypeFor[huma.ErrorModel](), true, "")
	failure := &huma.Response{
		Description: "A refusal or a failure", Content: map[string]*huma.MediaType{problemType: {Schema: problem}},
	}
	operation := huma.Operation{
		OperationID: r.id, Method: r.method, Path: "/v1" + r.path, Summary: r.summary, DefaultStatus: r.status,
		RequestBody: r.upload, Responses: map[string]*huma.Response{"default": failure},
		Security: []map[string][]string{{"token": {role}}}, RejectUnknownQueryParameters: true,
		MaxBodyBytes: maxBodyBytes + 1, BodyReadTimeout: -1, // each read has its deadline already
	}
	operation.Middlewares = huma.Middlewares{func(ctx huma.Context, next func(huma.Context)) {
		c := callOf(ctx.Context())
		err := cmp.Or(c.authorize(role), checkURL(c.request.URL), checkParameters(c.request, ctx.Operation()))
		if err == nil && r.method != http.MethodGet {
			err = c.readKey()
		}
		if err != nil {
			writeProblem(c.response, err)
			return
		}
		next(ctx)
	}}
	return operation
}

// checkURL refuses what would otherwise be dropped or changed on the way to a worker.
func checkURL(u *url.URL) error {
	query, _ := url.QueryUnescape(u.RawQuery)
	if _, err := url.ParseQuery(u.RawQuery); err != nil {
		return huma.Error400BadRequest("the query is malformed: " + err.Error())
	} else if !utf8.ValidString(u.Path + "?" + query) {
		return huma.Error400BadRequest("the URL has bytes that are not UTF-8")
	}
	return nil
}

// checkParameters refuses a parameter that is empty or repeated. One that is empty would count as absent,
// so a script's unset variable would widen a command.
func checkParameters(r *http.Request, operation *huma.Operation) error {
	query := r.URL.Query()
	for _, p := range operation.Parameters {
		values := map[string][]string{"query": query[p.Name], "header": r.Header.Values(p.Name)}[p.In]
		if slices.Contains(values, "") {
			return huma.Error400BadRequest("the parameter " + p.Name + " is empty")
		} else if len(values) > 1 && p.Schema.Type != huma.TypeArray {
			return huma.Error400BadRequest("the parameter " + p.Name + " is given more than once")
		}
	}
	return nil
}

// schemaName avoids the names that would mean nothing to a reader of the description.
func schemaName(t reflect.Type, hint string) string {
	name := huma.DefaultSchemaNamer(t, hint)
	if better, ok := map[string]string{"ErrorModel": "Problem", "Edge": "Link", "Beat": "Heartbeat"}[name]; ok {
		return better
	}
	return name
}

func newRoutes(mux *http.ServeMux) huma.API {
	description := &huma.OpenAPI{
		OpenAPI: "3.1.0",
		Info: &huma.Info{
			Title: "tensorferry pool", Version: "1",
			Description: "The API that `tensorferry coordinator --api` serves. Answers may gain fields.",
		},
		Components: &huma.Components{
			Schemas: huma.NewMapRegistry("#/components/schemas/", schemaName),
			SecuritySchemes: map[string]*huma.SecurityScheme{"token": {
				Type: "http", Scheme: "bearer",
				Description: "From `tensorferry token create --role`. An operator may do all that a viewer may.",
			}},
		},
	}
	formats := map[string]huma.Format{jsonType: huma.DefaultJSONFormat, "json": huma.DefaultJSONFormat}
	return humago.New(mux, huma.Config{OpenAPI: description, Formats: formats, DefaultFormat: jsonType})
}

// Description returns the OpenAPI document of the routes.
func Description() ([]byte, error) {
	description := NewServer(Config{}).routes.OpenAPI()
	answers := maps.Clone(description.Components.Schemas.Map())
	for _, item := range description.Paths {
		for _, operation := range []*huma.Operation{item.Post, item.Put, item.Patch, item.Delete} {
			if operation == nil {
				continue
			}
			operation.Parameters = append(operation.Parameters, keyParameter())
			if body := operation.RequestBody; body != nil && body.Content[jsonType] != nil {
				taken := description.Components.Schemas.SchemaFromRef(body.Content[jsonType].Schema.Ref)
				maps.DeleteFunc(answers, func(_ string, schema *huma.Schema) bool { return schema == taken })
			}
		}
	}
	for _, schema := range answers {
		schema.AdditionalProperties = nil
	}
	return json.MarshalIndent(description, "", "  ")
}

func (s *Server) addDescriptionRoute() {
	addRoute(s, route{
		id: "getDescription", method: http.MethodGet, path: "/openapi.json", viewers: true,
		summary: "Get this description",
	}, func(*call, *none) (json.RawMessage, error) { return Description() })
}
