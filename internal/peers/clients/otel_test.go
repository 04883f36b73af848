package clients

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leaseotel"
	"github.com/dblease/dblease/pool"
)

// scraped returns the option for a DB, and a function that gives the lines that Prometheus would scrape from it.
func scraped(t *testing.T) (lease.Option, func() []string) {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	require.NoError(t, err)
	server := serve(t, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return leaseotel.Option(leaseotel.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)), PoolName: "main"}),
		func() []string { return strings.Split(get(t, server, "/"), "\n") }
}

// sample returns the value of the one series with this name and these labels.
func sample(t *testing.T, lines []string, name string, labels ...string) string {
	var values []string
	for _, line := range lines {
		match := strings.HasPrefix(line, name+"{")
		for _, label := range append(labels, `db_client_connection_pool_name="main"`) {
			match = match && strings.Contains(line, label)
		}
		if match {
			values = append(values, line[strings.LastIndex(line, " ")+1:])
		}
	}
	require.Len(t, values, 1, "%s %s", name, labels)
	return values[0]
}

func TestOpenTelemetryMetrics(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		option, scrape := scraped(t)
		db := open(t, b, option)
		const route = `dblease_lease="visit"`
		waited := make(chan error)
		require.NoError(t, db.Run(t.Context(), "visit", func(ctx context.Context) error {
			plain(db).visit(lease.Cached(ctx), t, db)
			go func() {
				waited <- db.Run(t.Context(), "waiter", func(ctx context.Context) error { return plain(db).rename(ctx, "Ada") })
			}()
			testdb.Until(t, "the other waits", func() bool { return db.LeaseStats().Waiting == 1 })
			lines := scrape()
			assert.Equal(t, "1", sample(t, lines, "db_client_connection_count", `state="used"`))
			assert.Equal(t, "0", sample(t, lines, "db_client_connection_count", `state="idle"`))
			assert.Equal(t, "1", sample(t, lines, "db_client_connection_pending_requests"))
			return nil
		}))
		require.NoError(t, <-waited)

		lines := scrape()
		system := fmt.Sprintf("db_system_name=%q", b.Pick("sqlite", "postgresql"))
		assert.Equal(t, "1", sample(t, lines, "db_client_connection_count", `state="idle"`))
		assert.Equal(t, "1", sample(t, lines, "db_client_connection_max"))
		assert.Equal(t, "0", sample(t, lines, "db_client_connection_timeouts_total"))
		assert.Equal(t, "1", sample(t, lines, "db_client_connection_wait_time_seconds_count", route))
		assert.Equal(t, "1", sample(t, lines, "db_client_connection_use_time_seconds_count", route))
		assert.Equal(t, "2", sample(t, lines, "dblease_cache_hits_total", route))
		assert.Equal(t, "2", sample(t, lines, "db_client_operation_duration_seconds_count", route, system, `name="SELECT"`))
		assert.Equal(t, "1", sample(t, lines, "db_client_operation_duration_seconds_count", route, system, `name="UPDATE"`,
			fmt.Sprintf("db_namespace=%q", db.Info().Database), b.Pick(`db_namespace="main"`, `server_address="127.0.0.1",server_port="`)))

		require.NoError(t, db.Close())
		assert.NotContains(t, strings.Join(scrape(), "\n"), "db_client_connection_max")
	})
}

func TestOpenTelemetryLabelsAreBounded(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		option, scrape := scraped(t)
		db := open(t, b, option)
		server := serve(t, db.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			word := r.URL.Path[1:]
			_, err := db.ExecContext(r.Context(), "SELECT 1 AS "+word)
			assert.NoError(t, err)
			_, err = db.ExecContext(r.Context(), word)
			assert.Error(t, err)
		})))
		get(t, server, "/first")
		idle(t, db)
		series := len(scrape())
		for i := range 50 {
			get(t, server, fmt.Sprint("/word", i))
		}
		assert.Len(t, scrape(), series)
	})
}

func TestOpenTelemetrySpans(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		recorder := tracetest.NewSpanRecorder()
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
		db := open(t, b, leaseotel.Option(leaseotel.Config{TracerProvider: provider}))
		recorder.Reset()

		ctx, parent := provider.Tracer("test").Start(t.Context(), "request")
		require.NoError(t, db.Run(ctx, "spans", func(ctx context.Context) error {
			_, err := db.ExecContext(ctx, "INSERT INTO authors VALUES (2, 'secret')")
			require.NoError(t, err)
			_, err = db.ExecContext(ctx, "INSERT INTO authors VALUES (3, 'secret')")
			require.Error(t, err)
			return nil
		}))
		spans := recorder.Ended()
		require.Len(t, spans, 2)
		for _, span := range spans {
			assert.Equal(t, "INSERT", span.Name())
			assert.Equal(t, trace.SpanKindClient, span.SpanKind())
			assert.Equal(t, parent.SpanContext(), span.Parent())
			assert.True(t, span.EndTime().After(span.StartTime()))
			assert.Contains(t, span.Attributes(), attribute.String("db.query.text", "INSERT INTO authors VALUES (?, ?)"))
			assert.NotContains(t, fmt.Sprint(span.Attributes(), span.Status(), span.Events()), "secret")
		}
		assert.Equal(t, codes.Unset, spans[0].Status().Code)
		assert.Equal(t, codes.Error, spans[1].Status().Code)
		assert.Contains(t, spans[1].Attributes(), attribute.String("db.response.status_code", b.Pick("2067", "23505")))
	})
}

func TestOpenTelemetryCountsShedRequests(t *testing.T) {
	for _, b := range []testdb.Backend{testdb.SQLite, testdb.Postgres} { // they queue for the write lock, and for a connection
		option, scrape := scraped(t)
		db, err := dblease.Open(t.Context(), pool.Config{URL: b.URL(t), Size: 2}, option, lease.WithLogger(slog.New(slog.DiscardHandler)))
		require.NoError(t, err)
		require.Equal(t, "0", sample(t, scrape(), "dblease_connection_shed_total"))
		require.Error(t, testdb.Flood(t, func(ctx context.Context) error {
			return db.InTx(ctx, nil, func(ctx context.Context) error {
				time.Sleep(20 * time.Millisecond)
				return db.GetContext(ctx, new(int), "SELECT 1")
			})
		}))
		require.Positive(t, db.LeaseStats().Shed)
		require.Equal(t, fmt.Sprint(db.LeaseStats().Shed), sample(t, scrape(), "dblease_connection_shed_total"))
		require.NoError(t, db.Close())
	}
}

func TestOpenTelemetryTellsOfReplicas(t *testing.T) {
	primary := testdb.Own(t)
	standby := testdb.StandbyOf(t, primary)
	metrics, scrape := scraped(t)
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	db, err := dblease.Open(t.Context(), pool.Config{URL: primary.URL(), Replicas: []string{standby.URL()}},
		metrics, leaseotel.Option(leaseotel.Config{TracerProvider: provider}))
	require.NoError(t, err)
	defer db.Close()
	read := func() []attribute.KeyValue {
		ctx, _ := provider.Tracer("test").Start(t.Context(), "request")
		require.NoError(t, db.Run(lease.Replica(ctx), "reader", func(ctx context.Context) error { return db.GetContext(ctx, new(int), "SELECT 1") }))
		spans := recorder.Ended()
		return spans[len(spans)-1].Attributes()
	}
	server := `dblease_server="` + standby.Addr + `"`
	testdb.Until(t, "the replica answers", func() bool { return slices.Contains(read(), attribute.String("dblease.server", standby.Addr)) })
	assert.Equal(t, "1", sample(t, scrape(), "dblease_replica_reads_total", server))
	testdb.Until(t, "it is usable", func() bool { return sample(t, scrape(), "dblease_replica_usable", server) == "1" })

	testdb.Admin(t, standby.URL(), "SELECT pg_wal_replay_pause()")
	db.MustExec("CREATE TABLE later ()")
	assert.Contains(t, read(), attribute.String("dblease.server", "primary"))
	testdb.Until(t, "its lag shows", func() bool {
		lag, err := strconv.ParseFloat(sample(t, scrape(), "dblease_replica_lag_seconds", server), 64)
		return err == nil && lag > 0.2
	})
	assert.Equal(t, "0", sample(t, scrape(), "dblease_replica_usable", server))
}
