package clients

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/lease/jobs/jobsotel"
	"github.com/dblease/dblease/lease/leaseotel"
	"github.com/dblease/dblease/pool"
)

func TestJobsInOpenTelemetry(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for _, inMemory := range []bool{false, true} {
			spans, reader, ctx := tracetest.NewInMemoryExporter(), metric.NewManualReader(), t.Context()
			tracers, meters := trace.NewTracerProvider(trace.WithSyncer(spans)), metric.NewMeterProvider(metric.WithReader(reader))
			db, err := dblease.Open(ctx, pool.Config{URL: b.URL(t)}, leaseotel.Option(leaseotel.Config{TracerProvider: tracers, MeterProvider: meters}))
			require.NoError(t, err)
			defer db.Close()
			queue, err := jobs.NewDatabaseQueue(ctx, db)
			require.NoError(t, err)
			if inMemory {
				queue = jobs.NewProcessQueue()
			}
			runner, cfg := jobs.NewRunner(db, queue, jobs.Config{Backoff: time.Hour}), jobsotel.Config{TracerProvider: tracers, MeterProvider: meters}
			require.NoError(t, errors.Join(jobsotel.Instrument(runner, cfg), jobsotel.ObserveQueue(ctx, queue, cfg)))
			good := jobs.Register(runner, "good", func(ctx context.Context, _ string) error { return db.GetContext(ctx, new(int), "SELECT 1") })
			bad := jobs.Register(runner, "bad", func(_ context.Context, text string) error { panic(text) })
			request, span := tracers.Tracer("test").Start(ctx, "request")
			require.NoError(t, errors.Join(good.Enqueue(request, "secret"), bad.Enqueue(ctx, "secret")))
			span.End()
			spans.Reset()

			testdb.Until(t, "a job has an age", func() bool { return jobMetrics(t, reader)["queue.oldest_due kind=good"] > 0 })
			require.EqualValues(t, 1, jobMetrics(t, reader)["queue.length kind=good state=due"])
			require.ErrorContains(t, runner.Drain(ctx), "secret")
			after := jobMetrics(t, reader)
			require.Subset(t, after, map[string]float64{
				"duration kind=good outcome=succeeded": 1, "duration kind=bad outcome=retried": 1,
				"queue.length kind=good state=due": 0, "queue.length kind=bad state=delayed": 1, "queue.oldest_due kind=good": 0,
			})
			got := spans.GetSpans()
			require.Len(t, got, 3, "neither the runner nor the metrics make any of their own")
			require.Equal(t, got[1].SpanContext, got[0].Parent)
			require.Equal(t, span.SpanContext().SpanID(), got[1].Links[0].SpanContext.SpanID())
			require.Empty(t, got[2].Links)
			require.Equal(t, codes.Error, got[2].Status.Code)
			require.NotContains(t, fmt.Sprint(got), "secret")
		}
	})
}

// jobMetrics returns each gauge's value and each histogram's count.
func jobMetrics(t *testing.T, reader metric.Reader) map[string]float64 {
	var all metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &all))
	values := map[string]float64{}
	for _, scope := range all.ScopeMetrics {
		for _, m := range scope.Metrics {
			note := func(attributes attribute.Set, value float64) {
				name := m.Name
				for _, a := range attributes.ToSlice() {
					name += " " + string(a.Key) + "=" + a.Value.AsString()
				}
				values[strings.ReplaceAll(name, "dblease.job.", "")] = value
			}
			switch data := m.Data.(type) {
			case metricdata.Gauge[int64]:
				for _, p := range data.DataPoints {
					note(p.Attributes, float64(p.Value))
				}
			case metricdata.Gauge[float64]:
				for _, p := range data.DataPoints {
					note(p.Attributes, p.Value)
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					note(p.Attributes, float64(p.Count))
				}
			}
		}
	}
	return values
}
