// Package leaseotel reports a DB to OpenTelemetry: the db.client.connection.* metrics, db.client.operation.duration,
// and a client span for each statement.
//
// Every metric attribute comes from a small set. A span holds its statement with the literals masked, and the code of
// an engine's error but not its message.
package leaseotel

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/core"
)

const scope = "github.com/dblease/dblease/lease/leaseotel"

// serverKey is the attribute that names a replica, or says "primary".
const serverKey = "dblease.server"

// Config says where the telemetry goes. A zero field means its default.
type Config struct {
	MeterProvider  metric.MeterProvider // the global one
	TracerProvider trace.TracerProvider // the global one
	PoolName       string               // "default"; each DB in a process needs its own
}

// Option instruments a DB until its Shutdown. A failure to do so goes to [otel.Handle].
func Option(cfg Config) lease.Option {
	meter := cmp.Or(cfg.MeterProvider, otel.GetMeterProvider()).Meter(scope)
	tracer := cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()).Tracer(scope)
	return func(db *lease.DB) {
		info := db.Info()
		r := &reporter{
			database:   attribute.String("db.namespace", info.Database),
			host:       info.Host,
			port:       info.Port,
			tracer:     tracer,
			replicated: len(info.Config.Replicas) > 0,
			pool:       attribute.String("db.client.connection.pool.name", cmp.Or(cfg.PoolName, "default")),
			system:     attribute.String("db.system.name", "sqlite"),
		}
		if info.Backend == dburl.Postgres {
			r.system.Value = attribute.StringValue("postgresql")
		}
		if err := r.instrument(meter, db); err != nil {
			otel.Handle(err)
			return
		}
		lease.WithObserver(r.observe)(db)
	}
}

// reporter is fixed once instrument returns.
type reporter struct {
	tracer                 trace.Tracer
	replicated             bool
	pool, system, database attribute.KeyValue
	host                   string // the primary's; "" on SQLite
	port                   int
	wait, use, operation   metric.Float64Histogram
	hits                   metric.Int64Counter
	levels                 metric.Registration
}

func (r *reporter) instrument(meter metric.Meter, db *lease.DB) error {
	var errs []error
	histogram := func(name, description string) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10))
		errs = append(errs, err)
		return h
	}
	level := func(name, unit, description string) metric.Int64Observable {
		l, err := meter.Int64ObservableUpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return l
	}
	r.wait = histogram("db.client.connection.wait_time", "Time taken to get a connection.")
	r.use = histogram("db.client.connection.use_time", "Time for which a connection was held.")
	r.operation = histogram("db.client.operation.duration", "Time taken by a statement.")
	count := level("db.client.connection.count", "{connection}", "Connections, by state.")
	size := level("db.client.connection.max", "{connection}", "The size of the pool.")
	pending := level("db.client.connection.pending_requests", "{request}", "Callers that wait for a connection.")
	timeouts, err := meter.Int64ObservableCounter("db.client.connection.timeouts", metric.WithUnit("{timeout}"),
		metric.WithDescription("Waits for a connection that timed out."))
	errs = append(errs, err)
	shed, err := meter.Int64ObservableCounter("dblease.connection.shed", metric.WithUnit("{timeout}"),
		metric.WithDescription("Waits for a connection or for the write lock that were ended early, because callers that waited longer were hanging up."))
	errs = append(errs, err)
	usable := level("dblease.replica.usable", "{replica}", "1 while a replica is healthy and not too far behind, and otherwise 0.")
	lag, err := meter.Float64ObservableGauge("dblease.replica.lag", metric.WithUnit("s"),
		metric.WithDescription("For how long a replica had lacked something of the primary's when it was last asked."))
	errs = append(errs, err)
	reads, err := meter.Int64ObservableCounter("dblease.replica.reads", metric.WithUnit("{read}"),
		metric.WithDescription("Reads that a replica answered."))
	errs = append(errs, err)
	r.hits, err = meter.Int64Counter("dblease.cache.hits", metric.WithUnit("{hit}"),
		metric.WithDescription("Reads that a request's cache answered."))
	err = errors.Join(append(errs, err)...)
	if err != nil {
		return err
	}
	r.levels, err = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		const state = attribute.Key("db.client.connection.state")
		s, pool := db.LeaseStats(), metric.WithAttributes(r.pool)
		o.ObserveInt64(count, int64(s.InUse), metric.WithAttributes(r.pool, state.String("used")))
		o.ObserveInt64(count, int64(max(s.Open-s.InUse, 0)), metric.WithAttributes(r.pool, state.String("idle")))
		o.ObserveInt64(size, int64(s.Size), pool)
		o.ObserveInt64(pending, int64(s.Waiting), pool)
		o.ObserveInt64(timeouts, int64(s.Timeouts), pool)
		o.ObserveInt64(shed, int64(s.Shed), pool)
		for _, replica := range db.Replicas() {
			which, up := metric.WithAttributes(r.pool, attribute.String(serverKey, replica.Name)), int64(0)
			if replica.Problem == "" {
				up = 1
			}
			o.ObserveInt64(usable, up, which)
			o.ObserveFloat64(lag, replica.Lag.Seconds(), which)
			o.ObserveInt64(reads, int64(replica.Reads), which)
		}
		return nil
	}, count, size, pending, timeouts, shed, usable, lag, reads)
	return err
}

func (r *reporter) observe(ctx context.Context, e lease.Event) {
	name := attribute.String("dblease.lease", e.Label)
	switch e.Kind {
	case lease.EventCheckout:
		r.wait.Record(ctx, e.Duration.Seconds(), metric.WithAttributes(r.pool, name))
	case lease.EventRelease:
		r.use.Record(ctx, e.Duration.Seconds(), metric.WithAttributes(r.pool, name))
	case lease.EventCacheHit:
		r.hits.Add(ctx, 1, metric.WithAttributes(r.pool, name))
	case lease.EventStatement, lease.EventBoundary:
		r.statement(ctx, e, name)
	case lease.EventShutdown:
		if err := r.levels.Unregister(); err != nil {
			otel.Handle(err)
		}
	}
}

func (r *reporter) statement(ctx context.Context, e lease.Event, name attribute.KeyValue) {
	end, text := time.Now(), e.SQL()
	verb := operation(text)
	attributes := []attribute.KeyValue{r.system, r.database, r.pool, name, attribute.String("db.operation.name", verb)}
	host, port := r.host, r.port
	if e.Replica != "" {
		replica, number, _ := net.SplitHostPort(e.Replica)
		host = replica
		port, _ = strconv.Atoi(number)
	}
	if host != "" {
		attributes = append(attributes, attribute.String("server.address", host), attribute.Int("server.port", port))
	}
	if r.replicated {
		attributes = append(attributes, attribute.String(serverKey, cmp.Or(e.Replica, "primary")))
	}
	if e.Err != nil {
		attributes = append(attributes, attribute.String("error.type", errorType(e.Err)))
	}
	if code := dberrors.Code(e.Err); code != "" {
		attributes = append(attributes, attribute.String("db.response.status_code", code))
	}
	r.operation.Record(ctx, e.Duration.Seconds(), metric.WithAttributes(attributes...))
	if e.Label == core.JobRunner { // it polls, and would make a trace each time
		return
	}
	_, span := r.tracer.Start(ctx, verb, trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(end.Add(-e.Duration)),
		trace.WithAttributes(append(attributes, attribute.String("db.query.text", text))...))
	if e.Err != nil {
		span.SetStatus(codes.Error, errorType(e.Err))
	}
	span.End(trace.WithTimestamp(end))
}

func operation(text string) string {
	word, _, _ := strings.Cut(text, " ")
	word = strings.ToUpper(word)
	switch word {
	case "SELECT", "INSERT", "UPDATE", "DELETE", "MERGE", "WITH", "CALL", "CREATE", "ALTER", "DROP", "SET", "PRAGMA",
		"BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE":
		return word
	}
	return "OTHER"
}

func errorType(err error) string {
	for _, known := range []struct {
		err  error
		name string
	}{
		{dberrors.ErrOutcomeUnknown, "outcome_unknown"}, {dberrors.ErrConnectionTimeout, "connection_timeout"},
		{dberrors.ErrBusy, "busy"}, {dberrors.ErrUnavailable, "unavailable"},
		{context.Canceled, "canceled"}, {context.DeadlineExceeded, "deadline_exceeded"},
	} {
		if errors.Is(err, known.err) {
			return known.name
		}
	}
	return cmp.Or(dberrors.Code(err), "_OTHER")
}
