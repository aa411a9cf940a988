package wire

// kind is the first element of a frame. The numbers never change.
type kind uint32

func (*Hello) kind() kind           { return 1 }
func (*Welcome) kind() kind         { return 2 }
func (*Bye) kind() kind             { return 3 }
func (*Leave) kind() kind           { return 4 }
func (*Segment) kind() kind         { return 5 }
func (*Retire) kind() kind          { return 6 }
func (*Source) kind() kind          { return 7 }
func (*SourceGone) kind() kind      { return 8 }
func (*Cancel) kind() kind          { return 9 }
func (*Reply) kind() kind           { return 10 }
func (*Inspect) kind() kind         { return 11 }
func (*Send) kind() kind            { return 12 }
func (*Reserve) kind() kind         { return 13 }
func (*Reserved) kind() kind        { return 14 }
func (*Commit) kind() kind          { return 15 }
func (*Abort) kind() kind           { return 16 }
func (*Progress) kind() kind        { return 17 }
func (*Lend) kind() kind            { return 18 }
func (*Recall) kind() kind          { return 19 }
func (*Return) kind() kind          { return 20 }
func (*Recv) kind() kind            { return 21 }
func (*Fetch) kind() kind           { return 22 }
func (*Deliver) kind() kind         { return 23 }
func (*End) kind() kind             { return 24 }
func (*Release) kind() kind         { return 25 }
func (*Adopt) kind() kind           { return 26 }
func (*Purge) kind() kind           { return 27 }
func (*Drop) kind() kind            { return 28 }
func (*PeerHello) kind() kind       { return 29 }
func (*Envelope) kind() kind        { return 30 }
func (*Ship) kind() kind            { return 31 }
func (*Shipped) kind() kind         { return 32 }
func (*Revoke) kind() kind          { return 33 }
func (*Import) kind() kind          { return 34 }
func (*Unimport) kind() kind        { return 35 }
func (*Pull) kind() kind            { return 36 }
func (*Note) kind() kind            { return 37 }
func (*Control) kind() kind         { return 38 }
func (*Leaving) kind() kind         { return 39 }
func (*Subscribe) kind() kind       { return 40 }
func (*Events) kind() kind          { return 41 }
func (*Begin) kind() kind           { return 42 }
func (*Emit) kind() kind            { return 43 }
func (*Conclude) kind() kind        { return 44 }
func (*Deploy) kind() kind          { return 45 }
func (*Undeploy) kind() kind        { return 46 }
func (*Submit) kind() kind          { return 47 }
func (*Submitted) kind() kind       { return 48 }
func (*Output) kind() kind          { return 49 }
func (*Turn) kind() kind            { return 50 }
func (*Steer) kind() kind           { return 51 }
func (*Account) kind() kind         { return 52 }
func (*Attach) kind() kind          { return 53 }
func (*Work) kind() kind            { return 54 }
func (*Complete) kind() kind        { return 55 }
func (*Stage) kind() kind           { return 56 }
func (*Forget) kind() kind          { return 57 }
func (*Detached) kind() kind        { return 58 }
func (*Mail) kind() kind            { return 59 }
func (*Weights) kind() kind         { return 60 }
func (*SeekWeights) kind() kind     { return 61 }
func (*HaveWeights) kind() kind     { return 62 }
func (*GrantWeights) kind() kind    { return 63 }
func (*WeightsProgress) kind() kind { return 64 }
func (*DoubtWeights) kind() kind    { return 65 }
func (*Reload) kind() kind          { return 66 }
func (*Job) kind() kind             { return 67 }
func (*JobNews) kind() kind         { return 68 }
func (*JobQuery) kind() kind        { return 69 }
func (*Enlist) kind() kind          { return 70 }
func (*Assign) kind() kind          { return 71 }
func (*JobReport) kind() kind       { return 72 }
func (*JobResult) kind() kind       { return 73 }
func (*Halt) kind() kind            { return 74 }
func (*Survey) kind() kind          { return 75 }
func (*Advert) kind() kind          { return 76 }
func (*JobOffer) kind() kind        { return 77 }
func (*JobAck) kind() kind          { return 78 }
func (*Explain) kind() kind         { return 79 }
func (*Fork) kind() kind            { return 80 }
func (*Holders) kind() kind         { return 81 }
func (*Crowded) kind() kind         { return 82 }
func (*Hurry) kind() kind           { return 83 }
func (*Soon) kind() kind            { return 84 }
func (*OpenQueue) kind() kind       { return 85 }
func (*QueueCall) kind() kind       { return 86 }
func (*CacheCall) kind() kind       { return 87 }
func (*CachePut) kind() kind        { return 88 }
func (*CacheHave) kind() kind       { return 89 }
func (*CacheGrant) kind() kind      { return 90 }
func (*Exists) kind() kind          { return 91 }
func (*ListKeys) kind() kind        { return 92 }
func (*JobSecrets) kind() kind      { return 100 }

func init() {
	for _, empty := range []func() Frame{
		empty[Hello], empty[Welcome], empty[Bye], empty[Leave], empty[Segment], empty[Retire],
		empty[Source], empty[SourceGone], empty[Cancel], empty[Reply], empty[Inspect], empty[Send],
		empty[Reserve], empty[Reserved], empty[Commit], empty[Abort], empty[Progress], empty[Lend],
		empty[Recall], empty[Return], empty[Recv], empty[Fetch], empty[Deliver], empty[End],
		empty[Release], empty[Adopt], empty[Purge], empty[Drop], empty[PeerHello], empty[Envelope],
		empty[Ship], empty[Shipped], empty[Revoke], empty[Import], empty[Unimport], empty[Pull],
		empty[Note], empty[Control], empty[Leaving], empty[Subscribe], empty[Events], empty[Begin],
		empty[Emit], empty[Conclude], empty[Deploy], empty[Undeploy], empty[Submit], empty[Submitted],
		empty[Output], empty[Turn], empty[Steer], empty[Account], empty[Attach], empty[Work],
		empty[Complete], empty[Stage], empty[Forget], empty[Detached], empty[Mail], empty[Weights],
		empty[SeekWeights], empty[HaveWeights], empty[GrantWeights], empty[WeightsProgress],
		empty[DoubtWeights], empty[Reload], empty[Job], empty[JobNews], empty[JobQuery], empty[Enlist],
		empty[Assign], empty[JobReport], empty[JobResult], empty[Halt], empty[Survey], empty[Advert],
		empty[JobOffer], empty[JobAck], empty[Explain], empty[Fork], empty[Holders], empty[Crowded],
		empty[Hurry], empty[Soon], empty[OpenQueue], empty[QueueCall],
		empty[CacheCall], empty[CachePut], empty[CacheHave], empty[CacheGrant], empty[Exists], empty[ListKeys],
		empty[JobSecrets],
	} {
		define(empty().kind(), empty)
	}
}
