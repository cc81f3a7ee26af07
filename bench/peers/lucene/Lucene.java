// Lucene given its best case: one mapped segment, no query parser, and no count of hits unless one is asked for.
//
// A request is a line that starts with a number, and then that many lines. The first holds the texts, and the others queries.
// Each is timed here, so that the pipe costs Lucene nothing, and is answered by a line of JSON.

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.lucene.analysis.standard.StandardAnalyzer;
import org.apache.lucene.document.Field;
import org.apache.lucene.document.StringField;
import org.apache.lucene.document.TextField;
import org.apache.lucene.index.DirectoryReader;
import org.apache.lucene.index.IndexWriter;
import org.apache.lucene.index.IndexWriterConfig;
import org.apache.lucene.index.Term;
import org.apache.lucene.search.BooleanClause.Occur;
import org.apache.lucene.search.BooleanQuery;
import org.apache.lucene.search.IndexSearcher;
import org.apache.lucene.search.PhraseQuery;
import org.apache.lucene.search.Query;
import org.apache.lucene.search.TermQuery;
import org.apache.lucene.search.TopDocs;
import org.apache.lucene.search.TopScoreDocCollectorManager;
import org.apache.lucene.store.MMapDirectory;

public class Lucene {
    private static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));

    public static void main(String[] arguments) throws IOException {
        String[] request = INPUT.readLine().split(" ");
        IndexSearcher searcher = index(Path.of(arguments[0]), lines(request), Integer.parseInt(request[1]));
        System.out.println("{\"seconds\": 0, \"answers\": []}");
        for (String line = INPUT.readLine(); line != null; line = INPUT.readLine()) {
            request = line.split(" ");
            search(searcher, lines(request), request[1], Integer.parseInt(request[2]), request[3], Boolean.parseBoolean(request[4]));
        }
    }

    private static List<String> lines(String[] request) throws IOException {
        List<String> lines = new ArrayList<>();
        for (int left = Integer.parseInt(request[0]); left > 0; left--) {
            lines.add(INPUT.readLine());
        }
        return lines;
    }

    private static IndexSearcher index(Path path, List<String> texts, int buckets) throws IOException {
        MMapDirectory directory = new MMapDirectory(path);
        try (IndexWriter writer = new IndexWriter(directory, new IndexWriterConfig(new StandardAnalyzer()).setRAMBufferSizeMB(1024))) {
            for (int id = 0; id < texts.size(); id++) {
                Field bucket = new StringField("bucket", Integer.toString(id % buckets), Field.Store.NO);
                writer.addDocument(List.of(bucket, new TextField("body", texts.get(id), Field.Store.NO)));
            }
            writer.forceMerge(1);
        }
        return new IndexSearcher(DirectoryReader.open(directory));
    }

    private static void search(IndexSearcher searcher, List<String> queries, String operator, int k, String counting, boolean isFiltered)
            throws IOException {
        List<TopDocs> pages = new ArrayList<>();
        List<Long> totals = new ArrayList<>();
        long started = System.nanoTime();
        for (String words : queries) {
            Query query = query(words.split(" "), operator, isFiltered);
            TopDocs page = searcher.search(query, new TopScoreDocCollectorManager(k, counting.equals("Together") ? Integer.MAX_VALUE : k));
            pages.add(page);
            if (!counting.equals("None")) {
                totals.add(counting.equals("Apart") ? searcher.count(query) : page.totalHits.value());
            }
        }
        double seconds = (System.nanoTime() - started) / 1e9;
        var answers = pages.stream().map(page -> Arrays.stream(page.scoreDocs).map(hit -> List.of(hit.doc, hit.score)).toList());
        System.out.println("{\"seconds\": " + seconds + ", \"answers\": " + answers.toList() + ", \"totals\": " + totals + "}");
    }

    private static Query query(String[] words, String operator, boolean isFiltered) {
        Query query;
        if (operator.equals("Phrase")) {
            query = new PhraseQuery("body", words);
        } else {
            BooleanQuery.Builder terms = new BooleanQuery.Builder();
            for (String word : words) {
                terms.add(new TermQuery(new Term("body", word)), operator.equals("And") ? Occur.MUST : Occur.SHOULD);
            }
            query = terms.build();
        }
        Query filter = new TermQuery(new Term("bucket", "0"));
        return isFiltered ? new BooleanQuery.Builder().add(query, Occur.MUST).add(filter, Occur.FILTER).build() : query;
    }
}
